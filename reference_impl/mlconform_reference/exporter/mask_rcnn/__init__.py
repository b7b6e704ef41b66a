"""Inference for torchvision's Mask R-CNN, written so that no Python branch depends on data."""
