from mnistlm.cli import main

main()
