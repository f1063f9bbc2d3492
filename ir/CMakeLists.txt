graft_sources(sources . *)
graft_layer(ir ${sources}
  USES absl::cleanup absl::flat_hash_map absl::node_hash_map absl::status
       absl::statusor absl::strings spdlog::spdlog absl::function_ref Threads::Threads)
