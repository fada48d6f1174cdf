from minirl.cli import main

main()
