"""The scene in a browser. nvs draws the model; viser carries the pictures, and draws the panel and what lies on top."""
