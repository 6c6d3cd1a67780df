# Two nodes behind one service. Push the image to your registry, name it below, and then:
#
#   kubectl create secret generic leveret --from-literal=user=app --from-literal=password=... \
#     --from-literal=database=postgresql://leveret:...@postgres/leveret
#   kubectl apply -f packaging/kubernetes.yaml
apiVersion: v1
kind: Service
metadata:
  name: leveret
spec:
  # Any node will do, since a standby relays to the leader.
  selector:
    app: leveret
  ports:
    - { name: amqp, port: 5672 }
    - { name: management, port: 15672 }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: leveret
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app: leveret
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: leveret
spec:
  serviceName: leveret
  replicas: 2
  podManagementPolicy: Parallel
  minReadySeconds: 10
  selector:
    matchLabels:
      app: leveret
  template:
    metadata:
      labels:
        app: leveret
    spec:
      # Or a service's name could become a variable that the broker takes for a setting.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        runAsGroup: 999
        fsGroup: 999
        fsGroupChangePolicy: OnRootMismatch
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  app: leveret
      containers:
        - name: leveret
          image: leveret
          env:
            - name: LEVERET_CLUSTER
              valueFrom: { secretKeyRef: { name: leveret, key: database } }
            - name: LEVERET_NODE_NAME
              valueFrom: { fieldRef: { fieldPath: metadata.name } }
            - name: LEVERET_CLUSTER_ADDRESS
              valueFrom: { fieldRef: { fieldPath: status.podIP } }
            - name: LEVERET_CLUSTER_PORT
              value: "25672"
            - name: RABBITMQ_DEFAULT_USER
              valueFrom: { secretKeyRef: { name: leveret, key: user } }
            - name: RABBITMQ_DEFAULT_PASS
              valueFrom: { secretKeyRef: { name: leveret, key: password } }
          ports:
            - { name: amqp, containerPort: 5672 }
            - { name: management, containerPort: 15672 }
            - { name: cluster, containerPort: 25672 }
          # There is no liveness probe: a node that waits for its database or for a leader gains
          # nothing from a restart.
          readinessProbe:
            httpGet:
              path: /api/health/checks/ready-to-serve-clients
              port: management
            periodSeconds: 2
            timeoutSeconds: 5
          # Lets the other node catch up before this one leaves. If it fails, the pod stops anyway.
          lifecycle:
            preStop:
              exec:
                command:
                  - sh
                  - -c
                  - rabbitmq-upgrade await_online_quorum_plus_one --timeout 30 && rabbitmq-upgrade drain
          resources:
            requests: { cpu: "1", memory: 512Mi }
            limits: { memory: 1Gi }
          volumeMounts:
            - { name: data, mountPath: /var/lib/rabbitmq }
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 10Gi
