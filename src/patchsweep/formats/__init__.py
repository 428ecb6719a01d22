"""Images and labels: files to arrays and back."""
