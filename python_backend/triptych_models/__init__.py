"""The networks as plain torch modules, one file a family, each with its weight map."""
