"""The dashboard: a JSON API, and the pages that show it."""
