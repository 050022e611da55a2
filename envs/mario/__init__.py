"""Super Mario Bros., with one set of rules on either of two emulators."""
