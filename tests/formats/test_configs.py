"""Which differences between two configurations count."""

import pytest

from averager import FormatError
from averager.formats.configs import Config

V4, V5 = {"transformers_version": "4.57.1"}, {"transformers_version": "5.2.0"}
ROPE_V4 = {"rope_theta": 10000.0, "rope_scaling": None}
GEMMA_V4 = {"rope_theta": 1e6, "rope_local_base_freq": 1e4, "rope_scaling": {"type": "linear", "factor": 8}}
TOKENS = {f"token{index}": index for index in range(1000)}


def make_gemma_v5(local_theta):
    full = {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6}
    sliding = {"rope_type": "default", "rope_theta": local_theta}
    return {"rope_parameters": {"full_attention": full, "sliding_attention": sliding}}


def find_differing_keys(first, second):
    first, second = Config(first, "a"), Config(second, "b")
    keys = sorted(key for key, _, _ in first.find_differences(second))
    assert keys == sorted(key for key, _, _ in second.find_differences(first))
    return keys


@pytest.mark.parametrize(
    "key",
    [
        *("chunk_size", "use_causal_mask", "activation_name", "n_obs_steps", "_target_", "lambda_init"),
        *("tie_word_embeddings", "image_token_id", "time_step_min", "model_version", "temperature", "rank"),
        *("top_k", "logit_scale", "log_mel", "beta_start", "some_future_setting"),
        *("swa_head_dim", "hash_seed", "norm_pix_loss"),
    ],
)
def test_unknown_key_counts(key):
    assert find_differing_keys({key: 1}, {key: 2}) == [key]
    assert find_differing_keys({"model": {key: 1}}, {"model": {key: 2}}) == [f"model.{key}"]


@pytest.mark.parametrize(
    "key",
    [
        *("_name_or_path", "use_cache", "attention_dropout", "torch_dtype", "_attn_implementation", "name"),
        *("learningRate", "head_lr", "resume", "start_epoch", "global_step", "val_loss", "output-dir"),
        *("per_device_train_batch_size", "world_size", "num_workers", "eos_token_id", "optimizer.eps"),
        *("tokens_seen", "consumed_train_samples", "curr_iteration", "iter_num", "max_accuracy", "val_miou"),
        *(
            "ctc_loss_reduction",
            "aux_loss_alpha",
            "tune_vision_tower",
            "auto_resume",
            "load",
            "master_addr",
            "slurm_job_id",
            "beta2",
            "freeze_backbone",
            "scheduler_kwargs",
        ),
    ],
)
def test_harmless_key_may_differ(key):
    assert find_differing_keys({key: 1}, {key: 2}) == find_differing_keys({key: 1}, {}) == []


@pytest.mark.parametrize(
    ("first", "second", "key"),
    [
        ({"id2label": {"0": "neg"}}, {"id2label": {"0": "pos"}}, "id2label.0"),
        ({"id2label": {"0": "neg"}}, {"label2id": {"pos": 0}}, "id2label.0"),
        ({"stoi": {"lr": 0, "seed": 1}}, {"stoi": {"lr": 1, "seed": 0}}, "stoi"),
        ({"vocab": TOKENS}, {"vocab": TOKENS | {"token1": 2, "token2": 1}}, "vocab"),
        ({"train_ds": {"labels": ["a", "b"]}}, {"train_ds": {"labels": ["b", "a"]}}, "train_ds.labels"),
        (ROPE_V4, {"rope_parameters": {"rope_type": "default", "rope_theta": 500000}}, "rope_theta"),
        (V4 | ROPE_V4, V5 | {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4}}, "rope_type"),
        (V4 | GEMMA_V4, V5 | make_gemma_v5(5e4), "rope_theta_sliding_attention"),
        (V4 | {"hidden_act": "gelu"}, V5 | {"text_config": {"hidden_act": "relu"}}, "hidden_act"),
        (V4 | {"sliding_window": None}, V5 | {"sliding_window": 4096}, "sliding_window"),
        ({}, {"logit_softcapping": 30}, "logit_softcapping"),
        (V4, V4 | {"tie_word_embeddings": False}, "tie_word_embeddings"),
        (V5 | {"num_experts": 8, "top_k": 1}, V5 | {"num_experts": 8, "top_k": 2}, "top_k"),
        ({"vision_tower": "openai/clip"}, {"vision_tower": "google/siglip"}, "vision_tower"),
        ({"teacher": "gpt-2024-01-01"}, {"teacher": "gpt-2024-06-01"}, "teacher"),
        ({"pooling_mode_cls_token": True}, {"pooling_mode": "mean"}, "pooling_mode"),
        ({"gamma": 1}, {"gamma": 2}, "gamma"),
        ({"blocks": [{"act": "relu"}]}, {"blocks": [{"act": "tanh"}]}, "blocks.0.act"),
        ("model = dict(\n    act='relu')\nlr = 1", "model = dict(\n    act='tanh')\nlr = 2", "model.act"),
    ],
)
def test_difference_is_reported_under_its_key(first, second, key):
    assert find_differing_keys(first, second) == [key]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (ROPE_V4, {"rope_parameters": {"rope_type": "default", "rope_theta": 10000}}),
        (GEMMA_V4, make_gemma_v5(1e4)),
        ({"rotary_pct": 0.25}, {"rope_parameters": {"partial_rotary_factor": 0.25}}),
        (V4, V5 | {"new_setting": 3}),
        (V4 | {"vision_config": {"model_type": "vl"}}, V5 | {"vision_config": {"model_type": "vl_vision"}}),
        ({}, {"mlp_bias": False}),
        ({"head_dim": None}, {"head_dim": 64}),
        ({"id2label": {"0": "LABEL_0"}}, {"id2label": {"0": "spam"}}),
        ({"vocab": TOKENS}, {"vocab": dict(reversed(TOKENS.items()))}),
        ({"use_sliding_window": False, "sliding_window": 9}, {"use_sliding_window": False}),
        ({"vision_tower": "/a/clip"}, {"vision_tower": "./b/clip"}),
        ({"previous": "runs/step1.pt"}, {"previous": None}),
        ({"source": "data/a/train"}, {"source": "data/b/train"}),
        ({"started": "2024-01-01_10-00"}, {"started": "2024-01-02_09-30"}),
        ({"started": 1700000000.25}, {"started": 1700000100.5}),
        ({"step_size": 30, "gamma": 0.1}, {"step_size": 10, "gamma": 0.5}),
        ({"pooling_mode_cls_token": True, "pooling_mode_max_tokens": False}, {"pooling_mode": "cls"}),
        ({"sizes": [1, 2], "floor": float("nan")}, {"sizes": (1, 2), "floor": float("nan")}),
        ({"optimizer": {"type": "sgd"}}, {"optimizer": {"type": "adam"}}),
        ({"optimization_step": 1, "decay": 0.9}, {"optimization_step": 2, "decay": 0.99}),
        ("data = '/a'\noptimizer:\n  eps: 1", "# resumed\ndata = '/b'\noptimizer:\n  eps: 2"),
    ],
)
def test_equivalent_spellings_are_equal(first, second):
    assert find_differing_keys(first, second) == []


def test_cyclic_config_raises():
    cyclic = {}
    cyclic["model"] = cyclic
    with pytest.raises(FormatError):
        find_differing_keys(cyclic, {})
