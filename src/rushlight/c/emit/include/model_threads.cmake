
# The optional pool. Link to this target instead, to have @name@_start_threads.
find_package(Threads)
if(Threads_FOUND)
  add_library(@name@_threads STATIC EXCLUDE_FROM_ALL @name@_threads.c)
  target_link_libraries(@name@_threads PUBLIC @name@ Threads::Threads)
endif()
