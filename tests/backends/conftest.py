import os

# Read when Keras and JAX start. Several devices give sharded arrays.
os.environ |= {"KERAS_BACKEND": "jax", "JAX_NUM_CPU_DEVICES": "4"}
