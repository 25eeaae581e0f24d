"""`python -m keepwire.intake`, the name by which the keeper of every release starts the intake."""

from keepwire.tools.intake.main import main

if __name__ == "__main__":
    main()
