"""From axes to cases, placed on devices or skipped. Pure: it is handed a record of each machine."""
