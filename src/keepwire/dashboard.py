"""`python -m keepwire.dashboard`, the name by which a console starts the dashboard."""

import gc

if __name__ == "__main__":
    gc.disable()  # A request is waiting, and imports make no garbage.
    from keepwire.tools.console.dashboard import main

    main()
