from mlxserve.cli.main import main

main()
