# Run it from this folder: sunglint serve run search_service.yaml
# At its largest it takes 2 CPUs.
http_options:
  host: 127.0.0.1
  port: 8000

applications:
  - name: search
    import_path: search_service:app
    deployments:
      - name: Search
        num_replicas: 1  # It holds the documents.
        ray_actor_options: {num_cpus: 0}
      - name: Embedder
        ray_actor_options: {num_cpus: 0.5}
        autoscaling_config: {min_replicas: 0, max_replicas: 2, target_ongoing_requests: 32}
      - name: Reranker
        ray_actor_options: {num_cpus: 0.5}
        autoscaling_config: {min_replicas: 0, max_replicas: 2, target_ongoing_requests: 1}
