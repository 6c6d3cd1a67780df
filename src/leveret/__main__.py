from leveret.broker.cli.main import main

main()
