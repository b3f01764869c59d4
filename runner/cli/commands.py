"""The subcommands: the module of each, and its line in the help."""

# Each is imported only when it is used, which keeps `--help` and config errors quick.
COMMANDS = {
    "plan": ("plan", "validate and list the cases; measure nothing"),
    "list": ("listing", "the built-in benchmarks and suites"),
    "resume": ("resume", "finish a run that was cut short"),
    "ab": ("ab", "run two sides interleaved, and say whether B is slower"),
    "compare": ("compare", "verdicts from two stored runs"),
    "history": ("history", "follow each case over the stored runs, and name its changes"),
    "bisect": ("bisect", "find the first commit that is slower"),
    "report": ("report", "show or export stored runs"),
    "import": ("importing", "make a run from nccl-tests output"),
    "ui": ("ui", "start MLflow's UI and print the link to the curves"),
    "sync": ("sync", "bring MLflow up to date from run folders"),
    "doctor": ("doctor", "what this machine can do, and what is missing"),
}
