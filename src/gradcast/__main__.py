from gradcast.cli import main

main()
