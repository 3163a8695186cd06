from disagg.cli.main import main

main()
