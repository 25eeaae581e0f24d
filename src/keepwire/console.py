"""`python -m keepwire.console`, the name by which the keeper of every release starts the console."""

from keepwire.tools.console.main import main

if __name__ == "__main__":
    main()
