"""Editor examples: requests as an editor would send them, each with the text that really followed the cursor."""
