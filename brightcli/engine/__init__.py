"""The statistics, on sources of blocks. Nothing here knows a path or a file format."""
