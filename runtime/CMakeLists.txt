add_subdirectory(bootstrap)
