"""The one place that ties planning, execution, storage and tracking together."""
