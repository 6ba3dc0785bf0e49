"""Trainer, accelerate and DeepSpeed: a dropped step leaves their schedulers, logs and checkpoints in order."""
