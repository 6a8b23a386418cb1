"""The stages of a submit, each a function of its `SubmitRun`. `driver.py` has their order."""
