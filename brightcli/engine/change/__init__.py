"""Change detection: p-value maps, their fusion, segmentation and volumes."""
