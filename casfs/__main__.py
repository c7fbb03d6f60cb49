from casfs.cli import main

main()
