# Stores the sub-nodes in a Redis Cluster of three primaries with a replica each. See docs/cluster.md.
#   docker compose -f docker-compose.yml -f docker-compose.cluster.yml up --build
x-redis: &redis
  image: redis:8
  user: redis
  depends_on:
    secrets:
      condition: service_completed_successfully
  logging:
    driver: local

x-node: &node
  <<: *redis
  # With its append-only file, a restarted node does not need to be reloaded from Postgres.
  command:
    - sh
    - -euc
    - |
      password=$$(cat /var/lib/segsearch/secrets/segsearch_redis_password)
      exec redis-server --bind 0.0.0.0 --port 6379 --save '' --appendonly yes \
        --requirepass "$$password" --masterauth "$$password" \
        --cluster-enabled yes --cluster-node-timeout 5000 --cluster-require-full-coverage no "$$@"
    - sh
  networks:
    default:
      aliases: [cluster]
  restart: unless-stopped

x-client: &client
  environment:
    SEGSEARCH_CLUSTER_URL: redis://cluster:6379

services:
  search: *client
  # `segsearch reindex` runs on a worker and also writes to the cluster.
  worker: *client

  cluster-0: {<<: *node, volumes: [&secrets "secrets:/var/lib/segsearch/secrets:ro", "cluster-0:/data"]}
  cluster-1: {<<: *node, volumes: [*secrets, "cluster-1:/data"]}
  cluster-2: {<<: *node, volumes: [*secrets, "cluster-2:/data"]}
  cluster-3: {<<: *node, volumes: [*secrets, "cluster-3:/data"]}
  cluster-4: {<<: *node, volumes: [*secrets, "cluster-4:/data"]}
  cluster-5: {<<: *node, volumes: [*secrets, "cluster-5:/data"]}

  # Creates the cluster once. Later runs repeat node discovery, in case every address has changed.
  cluster-join:
    <<: *redis
    environment:
      NODES: cluster-0:6379 cluster-1:6379 cluster-2:6379 cluster-3:6379 cluster-4:6379 cluster-5:6379
    command:
      - sh
      - -euc
      - |
        export REDISCLI_AUTH=$$(cat /var/lib/segsearch/secrets/segsearch_redis_password)
        first=redis://$${NODES%% *}
        for node in $$NODES; do
          until redis-cli -e -u redis://$$node ping; do sleep 1; done
        done
        if redis-cli -u $$first cluster info | grep -q 'cluster_slots_assigned:0'; then
          exec redis-cli --cluster create $$NODES --cluster-replicas 1 --cluster-yes
        fi
        for node in $$NODES; do
          address=$$(getent ahostsv4 $${node%:*} | head -n 1 | cut -d ' ' -f 1)
          redis-cli -e -u $$first cluster meet $$address $${node#*:}
        done
    volumes: [*secrets]
    restart: on-failure

volumes:
  cluster-0:
  cluster-1:
  cluster-2:
  cluster-3:
  cluster-4:
  cluster-5:
