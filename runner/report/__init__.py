"""Reports of results, for people and for other tools: console tables, pages, charts and exports."""
