"""What a model based a prediction on: attention, occlusion and heatmaps."""
