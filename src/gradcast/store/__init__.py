"""The model directory on disk: catalog, versions, stored rows and format migrations. It handles state dicts only."""
