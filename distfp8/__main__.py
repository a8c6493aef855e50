import sys

from distfp8.cli import main

if __name__ == "__main__":
    sys.exit(main())
