apiVersion: v2
name: triptych
description: Hugging Face checkpoints, exported once and served by replicas of Triton
version: 0.1.0
appVersion: 0.1.0
