from keepwire.cli import main

main()
