"""The copy of run folders in MLflow, and MLflow's UI.

In the supervisor, `publisher` has `layout` turn each series into an MLflow run and `views` overlay the series. It sends
both over a `connection` to a child process. There `store` decides what is to be written, and `client` writes it.
"""
