"""What a person looks at: pages, heatmaps, and files for other tools."""
