from traingate.cli.main import main

main()
