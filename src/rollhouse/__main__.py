from rollhouse.cli import main

main()
