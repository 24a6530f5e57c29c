from flowsieve.cli import main

main()
