from kvchat.tui.cli.main import main

main()
