from bitparity.conformance.cli import main

main()
