"""Cross-validated graph classification runs."""
