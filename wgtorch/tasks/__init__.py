"""What programs are for. Each task is one file here, with its settings, preparation and answer.

Its twin for the browser has the same name, in runtime/js/src/tasks.
"""
