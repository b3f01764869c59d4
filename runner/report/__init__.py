"""Results for people and other tools: console, pages, plots and exports."""
