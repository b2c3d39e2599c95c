"""What a trained policy becomes: an exported file, a video, or a window."""
