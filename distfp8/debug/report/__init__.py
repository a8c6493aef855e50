"""`distfp8 report`: turns a statistics log into tables, a page and a suggested debug config."""

from distfp8.debug.report.command import add_arguments, run
