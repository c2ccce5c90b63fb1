"""Models that embed or classify images: ViT, DINOv2, CLIP and SigLIP."""
