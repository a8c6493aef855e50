"""`distfp8 doctor`: what is installed, what each recipe will run on, and whether the kernels are right."""

from distfp8.doctor.command import add_arguments, run
