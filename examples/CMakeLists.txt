add_executable(serve_requests serve_requests.cc)
graft_configure(serve_requests)
target_link_libraries(serve_requests PRIVATE graft::runtime)
