"""Pictures of results. Nothing here knows of inference."""
