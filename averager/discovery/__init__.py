"""From paths to checkpoints with metadata: scanning, names, sidecar files, trainers and logs."""
