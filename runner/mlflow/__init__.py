"""The copy of run folders in MLflow, and MLflow's UI.

In the supervisor, `curves` gathers a folder's series. `publisher` has `layout` turn each into an MLflow run and `views`
overlay them, and sends both over a `connection` to a child process. There `store` decides what is to be written, and
`client` writes it.
"""
