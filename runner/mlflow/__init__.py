"""The copy of run folders in MLflow, and MLflow's UI.

In the supervisor, `curves` gathers a folder's series. `publisher` has `layout` turn each into an MLflow run and `views`
overlay them, and sends both over a `connection` to a child process. There `store` decides what is to be written, and
`client` writes it.

To read a store, `reader` asks `fetcher` in such a process. That lays out each folder as `rebuilding` makes it, from
its `record` or else from its series.
"""
